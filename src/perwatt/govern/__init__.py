"""`perwatt govern`: saving energy on live traffic, and measuring the saving against a randomised holdout."""
