"""Filler text. Each word is so common that nearly every tokenizer gives it, with its space, one token."""

import hashlib

WORDS = """
time year people way day man thing woman life child world school state family student group country problem hand part
place case week company system program question work government number night point home water room mother area money
story fact month right study book eye job word business issue side kind head house service friend father power hour
game line end member law car city community name team minute idea body information back parent face level office door
health person art war history party result change morning reason research girl moment air teacher force education foot
boy age policy process music market sense nation plan college interest death experience effect use class control care
field development role effort rate heart show leader light voice wife police mind price report decision son view town
road arm difference value building action model season society tax director position player record paper space ground
form event official matter center couple site project activity star table need court oil situation cost industry figure
street image phone data picture practice piece land product doctor wall patient news test movie north love support
technology step baby computer type attention film tree source organization hair window evidence population truth song
good new first last long great little own other old big high different small large next early young important few
public same able make know take see come think look want give find tell ask seem feel try leave call keep begin help
turn start run move live believe bring happen write sit stand lose pay meet include continue set learn lead understand
watch follow stop create speak read allow add spend grow open walk win offer remember consider
""".split()[:256]  # noqa: SIM905


def words(name: str, count: int) -> list[str]:
    """The same name gives the same words, and a smaller count gives the start of them."""
    return [WORDS[byte] for byte in hashlib.shake_128(name.encode()).digest(count)]
