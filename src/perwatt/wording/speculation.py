"""What a result must say about the text that speculation was judged on."""

from perwatt.records.load import Load
from perwatt.records.note import Note


def speculation_note(load: Load, tokens_per_step: float | None, *, simulated: bool) -> Note:
    classes = load.classes
    gained = f"A step gave {tokens_per_step:.2f} tokens. " if tokens_per_step else ""
    if simulated:
        given = sorted({each.acceptance for each in classes.values() if each.acceptance is not None})
        source = f"{' and '.join(f'{share:.0%}' for share in given)}, as given" if given else "as usual for chat"
        steps = f": {tokens_per_step:.2f} tokens a step" if tokens_per_step else ""
        text = f"The acceptance of drafts is assumed ({source}{steps}), and the text is unchecked."
        return Note("acceptance-assumed", "warning", text)
    if filler := [name for name, each in classes.items() if not each.prompts and each.text != "natural"]:
        text = (
            f"{gained}But speculation was judged on filler text ({', '.join(filler)}), whose replies are far easier "
            "to guess than real ones. Measure it again with --prompts or --text natural."
        )
        return Note("speculation-on-synthetic", "warning", text)
    if built_in := [name for name, each in classes.items() if not each.prompts]:
        which = f" for {', '.join(built_in)}" if len(built_in) < len(classes) else ""
        text = (
            f"{gained}Speculation was judged on built-in natural text{which}. Yours may differ: give it with --prompts."
        )
        return Note("speculation-on-built-in", "warning", text)
    return Note("speculation-on-prompts", "advice", f"{gained}Speculation was judged on your own prompts.")
