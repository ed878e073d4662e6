"""Looking at a pipeline: `plan` explains and draws it, `measuring` profiles a run, `reporting` says what it found."""
