"""Going on from a state with a plan that has changed: `allow_changes=True`.

1. `comparing` finds what differs between the saved plan and the new one, and rebuilds the plan as it was.
2. `pairing` lines the two up, stage by stage, in the form in which a lane runs them.
3. `detecting` finds the functions that have changed, which only reading can tell.
4. `rewinding` rewrites each lane's position. Stages before the first change keep theirs. The later ones start afresh,
   and are first given what their old selves had read and not handed on.

`kinds` says which stages can start afresh. The result is an ordinary state of the new plan. `loading` takes a state
through these steps.
"""
