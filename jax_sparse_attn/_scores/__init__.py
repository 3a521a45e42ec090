"""The score program: all that the keywords and the users' functions do to one pair."""
