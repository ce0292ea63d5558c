from types import SimpleNamespace

import pytest
import tensorflow_datasets as tfds

import rlds_builders as rb
from rlds_builders import catalog
from rlds_builders.catalog.variant_files import list_file_names
from rlds_builders.demo import write_demo
from tests.support import rl_unplugged as rlu

FAMILIES = {
    builder.name: builder.FAMILY for builder in catalog.list_builder_classes() if builder.name.startswith("rb_")
}
RECORD_FACTORIES = {
    "rb_rlu_atari": rlu.make_atari_record,
    "rb_rlu_control_suite": rlu.make_control_record,
    "rb_rlu_dmlab": rlu.make_dmlab_record,
    "rb_rlu_locomotion": rlu.make_locomotion_record,
    "rb_rlu_rwrl": rlu.make_rwrl_record,
}


def iter_uninitialized_tfds_builders(prefix):
    """Yield TFDS's builder for each config of the datasets with `prefix`. `__init__` is skipped: it may access GCS."""
    for name in tfds.list_builders(with_community_datasets=False):
        if name.startswith(prefix):
            builder_class = tfds.builder_cls(name)
            for config in builder_class.BUILDER_CONFIGS:
                builder = object.__new__(builder_class)
                builder._builder_config = config
                builder._ds_config = SimpleNamespace(name=name.rpartition("_")[2])
                yield builder


def test_catalog_has_expected_variants():
    d4rl_counts = {"adroit": 24, "antmaze": 24, "bullet": 24, "carla": 4, "flow": 4, "kitchen": 3, "maze2d": 20}
    d4rl_counts |= {"minigrid": 2, "mujoco": 69}
    rl_unplugged_counts = {"atari": 46 * 5, "control_suite": 9, "dmlab": 21, "locomotion": 7, "rwrl": 40}
    expected = {f"rb_d4rl_{suffix}": variant_count for suffix, variant_count in d4rl_counts.items()} | {
        f"rb_rlu_{suffix}": variant_count for suffix, variant_count in rl_unplugged_counts.items()
    }
    assert {name: len(family.variants) for name, family in FAMILIES.items()} == expected
    variants = [variant for family in FAMILIES.values() for variant in family.variants.values()]
    assert len({variant.file for variant in variants}) == len(variants)
    assert all(
        variant.metadata["ref_min_score"] < variant.metadata["ref_max_score"]
        for variant in variants
        if variant.format == "d4rl"
    )
    assert all(tfds.builder_cls(name).FAMILY is family for name, family in FAMILIES.items())


def test_catalog_rl_unplugged_files_match_tfds():
    shard_counts = {
        builder.get_file_prefix().split("rl_unplugged/")[1]: builder.num_shards()
        for builder in iter_uninitialized_tfds_builders("rlu_")
    }
    expected = {(prefix.replace("//", "/").lstrip("/"), shard_count) for prefix, shard_count in shard_counts.items()}
    assert {
        (variant.file, variant.shard_count) for name in RECORD_FACTORIES for variant in FAMILIES[name].variants.values()
    } == expected


def test_catalog_d4rl_urls_include_tfds_urls():
    catalog_urls = {
        f"{family.base_location}/{variant.file}" for family in FAMILIES.values() for variant in family.variants.values()
    }
    tfds_urls = set()
    fake_download_manager = SimpleNamespace(download_and_extract=lambda urls: tfds_urls.update(urls.values()))
    for builder in iter_uninitialized_tfds_builders("d4rl_"):
        builder._generate_examples = lambda path: None
        builder._split_generators(fake_download_manager)
    assert len(tfds_urls) > 100
    assert tfds_urls <= catalog_urls


@pytest.mark.parametrize("family", FAMILIES)
def test_tfds_load_downloads_builds_and_reads(tmp_path, mirror_server, family):
    name, variant = next(iter(FAMILIES[family].variants.items()))
    files = [mirror_server.directory / file for file in list_file_names(variant, [0, 2])]
    for index, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        if variant.shard_count:
            rlu.write_shard(file, [RECORD_FACTORIES[family](index)])
        else:
            write_demo(file)
    options = {"shards": "0,2"} if variant.shard_count else {}
    episodes, info = tfds.load(
        f"{family}/{name}", split="train", data_dir=tmp_path / "data", with_info=True, builder_kwargs=options
    )
    original_dataset = rb.open(files[0].parent if variant.shard_count else files[0], **variant.options, **options)
    rewards_by_index = {
        int(episode["episode_index"]): next(iter(episode["steps"].batch(10_000)))["reward"].numpy()
        for episode in episodes
    }
    assert [rewards_by_index[index].tolist() for index in range(len(rewards_by_index))] == [
        episode.steps["reward"].tolist() for episode in original_dataset
    ]
    assert sorted(mirror_server.requested_paths) == [f"/{file.relative_to(mirror_server.directory)}" for file in files]
    assert rb.verify(original_dataset, info.data_dir)
    assert rb.open(info.data_dir).metadata.items() >= variant.metadata.items()
    assert info.citation.startswith("@misc") and info.redistribution_info.license and info.homepage
