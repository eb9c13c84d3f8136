"""
Finds a model's RMS norms, and makes them use ovd wherever that computes what their own code does.

`candidates` picks the modules, and `switch` gives them a class with the method in `forward`. That
asks `verdicts` for a `plan`, which `serving` carries out. A verdict comes from `probe`, which runs
the module's code on a `stand_in`. Meanwhile `code_watch` follows the Python, `recorder` the tensor
ops, and `algebra` works out what they compute.
"""
