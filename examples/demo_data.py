"""Write paragraphs of Python's own reference manual as train.jsonl and held_out.jsonl, in the folder given."""

import json
import random
import sys
from pathlib import Path
from pydoc_data.topics import topics

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
paragraphs = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
prose = sorted(text for text in paragraphs if 100 < len(text) < 220 and text[0].isupper() and text.endswith("."))
random.Random(0).shuffle(prose)
for name, texts in (("held_out", prose[:32]), ("train", prose[32:160])):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
