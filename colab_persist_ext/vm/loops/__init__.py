"""Lets a loop or a library's training go on where it was cut off, in a kernel or in a script.

The program simply runs again. At the start of each loop, a `survey` of all that the loop can reach
is compared with that of the run which was cut off. Then the `changes` that the loop had made are
applied to the live objects, and a second survey checks the result. `progress` does this for both
`loop` and `training`, and says what it could not make exact.
"""
