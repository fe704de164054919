"""What programs may rely on. A line may be added to surface.txt, but none may be changed or go."""

import argparse
import inspect
import pathlib

import seqjax
from seqjax import extend
from seqjax.cli.main import build_parser
from seqjax.config.loading import preset_names
from seqjax.config.schema import KEYS
from seqjax.inference.token_ids import ModelTokenizer
from seqjax.loaded_model import Model
from seqjax.serving import app, requests

PINNED = pathlib.Path(__file__).with_name("surface.txt")
# What docs/extending.md tells plugins to call, read or override. The rest of a class is private.
EXTENDED = {
    "Attention": "__call__ attend attend_masked heads kv_heads head_size linear",
    "AttentionInputs": "positions lengths mask",
    "MLP": "__call__ hidden_size activation linear",
    "Linear": "features axes settings",
    "LinearSettings": "from_config",
    "Norm": "from_config epsilon",
    "Block": "__call__ attention_branch mlp_branch pre_norm add_residual config kernels",
    "GPT": "__call__ block_type embed_tokens config kernels vocab_size",
    "LanguageModelling": "losses logits weights frozen_state",
    "PreferenceLearning": "losses answer_scores metric_names",
    "Seq2Seq": "losses weights frozen_state",
    "Classification": "losses weights frozen_state",
    "Metric": "total weight",
    "Family": "model_type architecture prefix implied settings required weights buffers ignored",
    "Setting": "theirs ours default values",
    "Weight": "theirs ours transposed prefixed",
}


def command_lines(parser, name):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from command_lines(inner, f"{name} {word}")
        elif action.dest != "help":
            for flag in action.option_strings or [action.dest.upper()]:
                yield f"{name} {flag}" + " (required)" * action.required
                yield from (f"{name} {flag} {choice}" for choice in action.choices or ())


def parameter_lines(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        kind = f"argument {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name
        yield f"{name}({each.name}{default}) {kind.lower()}"


def surface():
    yield from command_lines(build_parser(), "seqjax")
    yield from (f"preset {name}" for name in preset_names())
    for key, field in KEYS.items():
        yield f"key {key} {field.type.__name__} {field.default!r}"
        yield from (f"key {key} = {choice!r}" for choice in field.metadata.get("choices", ()))
    yield from (f"seqjax.{name}" for name in seqjax.__all__)
    for function in (seqjax.prepare, seqjax.train, seqjax.load, seqjax.batches, seqjax.register):
        yield from parameter_lines(f"seqjax.{function.__name__}", function)
    yield from member_lines("model", Model, public_names(Model))
    yield from member_lines("model.tokenizer", ModelTokenizer, public_names(ModelTokenizer))
    yield from route_lines()
    yield from (f"seqjax.extend.{name}" for name in extend.__all__)
    yield from parameter_lines("seqjax.extend.param", extend.param)
    for name, members in EXTENDED.items():
        yield from member_lines(f"seqjax.extend.{name}", getattr(extend, name), members.split())


def route_lines():
    yield from (f"route {method} {path}" for method, path in app.ROUTES)
    bodies = (requests.Chatting, requests.Completing, requests.Embedding, requests.Predicting)
    for body in bodies:
        yield from (f"field of {body.__name__.lower()}: {name}" for name in body.model_fields)


def public_names(cls):
    return [name for name in vars(cls) if not name.startswith("_")]


def member_lines(title, cls, names):
    for name in names:
        fields = {*getattr(cls, "__dataclass_fields__", ()), *getattr(cls, "_fields", ())}
        if name not in fields and callable(member := getattr(cls, name)):
            yield from parameter_lines(f"{title}.{name}", member)
        else:
            yield f"{title}.{name}"


def test_nothing_public_has_gone_and_nothing_is_public_by_accident():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - now, "programs rely on these"
    assert not now - pinned, "add these to surface.txt, if they are meant to stay for good"
