"""Reading instructions from CSV files in the dialects that spreadsheets write."""

import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import Field
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.idle_episodes import make_idle_source

VALID_CSV = 'episode,instruction\n0,"lift, then pour"\n2,café\n3,007\n'
EXPECTED_INSTRUCTIONS = ["lift, then pour", "reach", "café", "007"]


def apply_instructions_csv(content, directory):
    (directory / "tasks.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    dataset = rb.Dataset(make_idle_source("delta")).with_instructions(directory / "tasks.csv")
    return dataset[:4].table()["instruction"].to_pylist()


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n") + ",\r\n,\r\n",
        "Episode;Instruction\r0;lift, then pour\r2;café\r3;007",
        "sep=;\nepisode;instruction\n0;lift, then pour\n2;café\n3;007\n",
        "My labels\t\t\ntask\t Episode \tnotes\nlift, then pour \t0.0\tok\n\t1\tskip\ncafé\t2\t\n007\t 3\t\n",
        VALID_CSV + "2,café\n",
        VALID_CSV.replace(" ", "\xa0"),
    ],
)
def test_with_instructions_reads_spreadsheet_csv_dialects(content, tmp_path):
    assert apply_instructions_csv(content, tmp_path) == EXPECTED_INSTRUCTIONS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV.encode("cp1252"), "UTF-8"),
        (VALID_CSV.encode("utf-16"), "UTF-8"),
        (VALID_CSV.partition("\n")[2], "header row"),
        (VALID_CSV.replace('"', ""), "rows with the same cell count"),
        (VALID_CSV + "8,more\n", "no episode 8"),
        (VALID_CSV + "2,other\n", "episode 2, found two"),
        (VALID_CSV + ",more\n", "episode number in the row with the instruction 'more'"),
        (VALID_CSV + "1.5,more\n", "found '1.5'"),
        ('episode,instruction\n0,"lift\n2,pour\n', "quote"),
        ("episode,instruction\n", "header and rows"),
        ("", "empty"),
    ],
)
def test_with_instructions_rejects_malformed_csv(content, message, tmp_path):
    with pytest.raises(rb.Error, match=message):
        apply_instructions_csv(content, tmp_path)


def test_with_instructions_removes_formula_escape(tmp_path):
    assert apply_instructions_csv("episode,instruction\n0,'=1+1\n1,'twas\n2,'007", tmp_path)[:3] == [
        "=1+1",
        "'twas",
        "007",
    ]


def test_with_instructions_sets_existing_fields_or_adds_one():
    fields = FLAT_FIELDS | {"observation/natural_language_instruction": Field("bytes", (1,))}
    del fields["observation"]
    source = make_random_source(fields, episode={"episode_metadata/language_instruction": Field("text")})
    episode = rb.Dataset(source).with_instructions({1: "pour"})[1]
    assert episode["episode_metadata/language_instruction"] == "pour"
    assert episode["steps/observation/natural_language_instruction"].tolist() == [[b"pour"]] * len(episode)
    unlabeled_dataset = rb.Dataset(make_random_source()).with_instructions({1: "pour"})
    assert [set(episode.steps["language_instruction"]) for episode in unlabeled_dataset[:2]] == [{""}, {"pour"}]


def test_instructions_key_is_relative_to_config_and_changes_cache_key(tmp_path):
    stored_dataset = rb.convert(make_idle_source("delta"), tmp_path / "demos")
    (tmp_path / "clean.yaml").write_text("{instructions: tasks.csv, exclude: [2]}")
    cache_keys = []
    for text in ("pour", "stir"):
        (tmp_path / "tasks.csv").write_text(f"episode,instruction\n2,gone\n3,{text}\n")
        dataset = rb.configured(stored_dataset, tmp_path / "clean.yaml")
        assert dataset[2].steps["language_instruction"][0] == text
        cache_keys.append(repr(dataset.source.compute_cache_key()))
    assert len(set(cache_keys)) == 2
