"""Rules for the names in the source."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Users know both: transformers' `Trainer` and the federated one. Each is always used with its package.
PUBLIC_TWICE = {"Trainer"}


def test_no_class_name_stands_for_two_things():
    places = defaultdict(list)
    for path in (*ROOT.glob("kvserver/**/*.py"), *ROOT.glob("client/kvstore/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    repeated = {name: paths for name, paths in places.items() if len(paths) > 1}
    assert repeated.keys() == PUBLIC_TWICE, str(repeated)
