"""The mathematics in plain XLA, for any platform and for higher derivatives."""
