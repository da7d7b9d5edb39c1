"""A call's arguments, checked and put in one form."""
