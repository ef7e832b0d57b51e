from scripts.dashboards.output import FOLDER, rendered

for name, text in rendered().items():
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / name).write_text(text)
    print(FOLDER / name)
