"""
The "ovd" implementation of transformers' experts modules (the MLPs of a mixture of experts).

    switch       moves a model to it and back
    forward      gives each call to ovd's layer, or else to transformers' code
    layer        what ovd computes, from the steps in ops and swiglu
    verdicts     remembers whether each module has passed its probe
    probe        compares ovd's layer with the module's own code, on a stand_in, under confinement
    choice       the name that a model's config holds

Importing switch or choice does not import transformers.
"""
