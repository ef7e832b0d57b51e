"""The dashboards as the files that are committed."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from scripts.dashboards import compare, gpus, health, incidents, layers

FOLDER = Path(__file__).parents[2] / "dashboards/deploy/grafana/dashboards/fp8guard"


def rendered() -> dict[str, str]:
    files = {}
    for module in (health, layers, incidents, gpus, compare):
        data = json.loads(JSONEncoder().encode(module.build()))
        for variable in data["templating"]["list"]:
            for key in ("auto", "auto_min", "auto_count"):  # the SDK gives them to every kind of variable
                variable.pop(key, None)
        for control in (*data["links"], *data["annotations"].setdefault("list", [])):
            del control["placement"]  # the SDK's default hides it in a menu
        files[f"{data['uid']}.json"] = json.dumps(data, indent=2, sort_keys=True) + "\n"
    return files
