"""The estimators' mathematics: arrays in, arrays out."""
