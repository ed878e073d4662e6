"""One pipeline for each public operation, with the items that it must give. Each module here has some in `CASES`."""

import importlib
import pkgutil

CASES = {
    name: case
    for module in pkgutil.iter_modules(__path__)
    for name, case in importlib.import_module(f"{__name__}.{module.name}").CASES.items()
}
