"""The sentences that a study stores in its result: reasons, notes, offers and what each knob did."""
