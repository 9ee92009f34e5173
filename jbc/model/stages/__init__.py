"""The stages of a fold, one per module. `registry` lists the stages in order of execution."""
