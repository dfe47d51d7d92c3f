"""The words of the built-in prompts."""

SUBJECTS = (
    "why bread rises",
    "how a town should prepare for floods",
    "the spread of the printing press",
    "how vaccines train the immune system",
    "saving for retirement on a small income",
    "how birds find their way when they migrate",
    "whether cities should charge for road use",
    "learning a second language as an adult",
    "how a computer finds a web page",
    "the rise and fall of canal transport",
    "running a first meeting with a new team",
    "what makes a volcano erupt",
    "choosing between renting and buying a home",
    "how sleep affects memory",
    "the origins of jazz",
    "keeping a small restaurant in business",
    "how the tides work",
    "training for a first long-distance run",
    "why prices rise when money is cheap",
    "caring for an old wooden house",
    "how maps distort the world",
    "what juries are for",
    "planning two weeks of travel by train",
    "how forests recover after a fire",
)
FORMS = (
    "Write a long, thorough explanation of this subject for a curious beginner: {}.",
    "Write a long story, with several scenes and some dialogue, that turns on this subject: {}.",
    "Write a long debate between two experts who disagree about this subject: {}.",
    "Draft a detailed lesson plan, with exercises and their answers, on this subject: {}.",
    "Write a long, friendly letter to a relative who has asked you about this subject: {}.",
    "List ten common mistakes about this subject, and correct each one at length: {}.",
    "Write a long magazine article, with a strong opening and real examples, about this subject: {}.",
    "Prepare a detailed briefing, with background, options and risks, on this subject: {}.",
)
PROBLEMS = (
    "Write a Python program that merges overlapping calendar bookings. Add tests, and explain each part in detail.",
    "Design the tables of a lending library in SQL, write five useful queries, and explain how each one works.",
    "Write a JavaScript cache that forgets its oldest entries. Explain it in detail, and discuss the edge cases.",
    "Write a shell script that keeps the last seven backups of a folder, and explain at length what could go wrong.",
    "A loan of 12,000 costs 6% a year and is repaid monthly over three years. Work out the first six payments in full.",
    "Two dice are thrown three times. Work out the chance of at least one seven in two different ways, step by step.",
    "Prove that there is no largest prime, and then explain in depth why each step of the proof is needed.",
    "A tank fills in six hours by one pipe and nine by another, and leaks dry in twelve. Solve for three variations.",
)
FOLLOW_UPS = (
    "Go on at the same length, and cover what you left out.",
    "Now give a long, worked example that you have not used yet.",
    "What would a critic say to that? Answer each objection in full.",
    "Explain in detail how this would differ in another country or another century.",
    "Suggest what I should learn next, and describe each step at length.",
)
PASSAGES = (
    """The ferry left the harbour a little after six, when the fog had lifted enough for the pilot to see the second
    buoy. Most of the passengers were regulars who slept through the crossing, but a few visitors stood at the rail
    and watched the town shrink behind them. The service has run at a loss for years. Each spring the council debates
    whether to end it, and each spring the islanders fill the public gallery until the motion is withdrawn. Nobody has
    yet found a cheaper way to get the children to school.""",
    """Soil is slow to make and quick to lose. A layer as thick as a finger can take several centuries to form, as rock
    weathers and dead plants rot, yet one heavy storm may strip it from a bare slope in an afternoon. Farmers who leave
    stubble on their fields through the winter lose far less, because the stalks break the force of the rain and the
    roots hold the ground together. The practice has costs too: weeds are harder to control, and the earth warms later
    in the spring.""",
    """Thank you for your message about the delayed order. I have looked into it, and the parcel was sent to our old
    warehouse by mistake, where it sat for four days before anyone noticed. It is now on its way, and should reach you
    by Thursday. We have refunded the delivery charge, which will appear on your statement within a week. If the timing
    no longer suits you, reply to this note and we will arrange a collection at no cost. I am sorry for the trouble
    that this has caused.""",
    """Before mechanical clocks, an hour was not a fixed length. Daylight was divided into twelve parts whatever the
    season, so a summer hour was long and a winter hour short. The first tower clocks could not follow that rule, and
    towns gradually bent their habits to the machine. Markets opened on the stroke of a bell, and workers began to be
    paid for their time instead of their output. Every place still kept its own noon until the railways, whose
    timetables made the differences impossible to live with.""",
    """The team met on Tuesday to review last week's outage. A routine change had filled the disk of the main database,
    and the alert that should have warned us had been silenced during an earlier repair. Customers could not sign in for
    about forty minutes. We agreed that silenced alerts will now expire after a day, and that large changes will be
    tried on a copy first. One question stayed open: whether the reporting jobs should move to a separate server, which
    would be safer but adds to the monthly bill.""",
    """To make the soup, soften two onions in butter over a low flame, and do not let them brown. Add the carrots and a
    spoonful of cumin, stir for a minute, then pour in enough stock to cover everything. Leave it to simmer until a
    knife slides through the largest piece. Blend it while it is hot, and thin it with water if it seems heavy. A
    squeeze of lemon at the end matters more than you would expect. It keeps for three days, and tastes better on the
    second.""",
    """She had not meant to keep the piano. It came with the flat, because the previous tenant could not get it down the
    stairs, and for a year it served as a shelf for letters and keys. Then one wet Sunday she lifted the lid and picked
    out a tune that her grandfather used to whistle. Two of the notes were dead and the rest were flat. The neighbour
    below knocked that evening, and she opened the door ready to apologise, but he had only come to say that he used to
    be a tuner.""",
    """A study that finds a link between two things has not shown that one causes the other. People who take vitamins
    live longer, for instance, but they also tend to be richer, to smoke less and to see a doctor sooner. The surest way
    to separate these influences is to assign the treatment by lot, so that the groups differ in nothing else. Such
    trials are expensive, and sometimes they would be wrong to run. Researchers then look for accidents of law or
    geography that have done the sorting for them.""",
    """The tenant shall keep the premises in good repair, fair wear excepted, and shall tell the owner promptly of any
    leak or fault in the wiring. Either party may end this agreement by giving two months' notice in writing. The
    deposit will be returned within thirty days of departure, less the reasonable cost of any damage, for which receipts
    must be shown. No alteration may be made without consent, though consent will not be withheld for shelves, curtains
    or a change of paint.""",
    """From the pass, the trail drops steeply through loose stone before it levels out by a stream. Fill your bottles
    here, since there is no more water until the hut. The next stretch crosses open moor, where the path is faint and
    the markers are easy to miss in cloud. Keep the ridge on your left and you will not go far wrong. Strong walkers
    finish in five hours, but allow seven, and turn back if the wind is rising, because the last bridge closes in bad
    weather.""",
    """Sales grew modestly in the third quarter, helped by a warm autumn and a new contract with a chain of garden
    centres. Profit fell all the same, as the price of timber rose faster than we could pass it on. We have delayed the
    second workshop until the outlook is clearer. Orders for next year are ahead of where they stood twelve months ago,
    and the board expects margins to recover by summer, provided that shipping costs stay near their present level.""",
    """An octopus has no bones, and can pour itself through any gap that is wider than its beak. Most of its nerve cells
    lie in its arms, each of which explores and tastes with little direction from the brain. Keepers tell of animals
    that unscrew jars, squirt water at lamps and raid other tanks by night. What puzzles biologists is that such a
    clever creature lives alone and dies within a year or two, with no parent to learn from and no young to teach.""",
)
