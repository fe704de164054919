"""Small learnable data for each task, made up by rule."""

import csv
import random

from tests.support import TINY

WORDS = {
    "rot": "red",
    "blau": "blue",
    "hund": "dog",
    "katze": "cat",
    "klein": "small",
    "und": "and",
}
SMALL = TINY | {
    "model.layers": 1,
    "model.context": 48,
    "batch.tokens": 384,
    "batch.buckets": 2,
    "train.eval_every": 0,
}
TOWERS = {"data.tokenizer": "trigram", "data.vocab_size": 200, "model.towers": "32,16"}
TOWERS |= {"model.tower_activations": "tanh", "model.init": "glorot"}


def phrases(count, seed=0):
    rng = random.Random(seed)
    return [rng.choices(list(WORDS), k=rng.randint(1, 4)) for _ in range(count)]


def english(words):
    return " ".join(WORDS[word] for word in words)


def animal(words):
    return "dog" if "hund" in words else "cat" if "katze" in words else "none"


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def write_csv(path, rows, **dialect):
    with open(path, "w", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_task(task, folder, count=80, seed=0):
    """Writes data for a task, and returns what --data takes."""
    folder.mkdir(parents=True, exist_ok=True)
    texts, others = phrases(count, seed), phrases(count, seed + 100)
    if task in ("seq2seq", "tag-text"):
        write_lines(folder / "qa.SRC.snt", map(" ".join, texts))
        write_lines(
            folder / "qa.TGT.snt",
            (f"{animal(t)}\t" * (task == "tag-text") + english(t) for t in texts),
        )
        return folder
    if task == "lm":
        return write_lines(folder / "lines.snt", map(" ".join, texts))
    if task == "retrieval":
        triples = (
            (" ".join(a), english(a), english(b)) for a, b in zip(texts, others, strict=True)
        )
        return write_lines(folder / "triples.txt", map("\t".join, triples))
    if task == "classify":
        return write_csv(
            folder / "texts.csv", [("text", "label"), *((" ".join(t), animal(t)) for t in texts)]
        )
    if task == "label":
        tag = {"hund": "B-ANIMAL", "katze": "B-ANIMAL", "rot": "B-COLOUR", "blau": "B-COLOUR"}
        return write_lines(
            folder / "words.conll", ("".join(f"{w}\t{tag.get(w, 'O')}\n" for w in t) for t in texts)
        )
    rows = [
        (" ".join(a), " ".join(b), 1 + 4 * len({*a} & {*b}) / len({*a, *b}))
        for a, b in zip(texts, others, strict=True)
    ]
    return write_csv(folder / "pairs.csv", [("text1", "text2", "score"), *rows])
