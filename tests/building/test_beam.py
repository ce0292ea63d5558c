"""The Beam executor writes the same bytes as a local build."""

import os
import signal
from contextlib import suppress

import pytest

import rlds_builders as rb
from rlds_builders.building.beam import BeamExecutor
from rlds_builders.transforms.subset import SubsetSource
from tests.support.cli_runner import ROOT, run_cli
from tests.support.dataset_scan import scan_dataset
from tests.support.flat_files import make_flat_arrays, save_arrays

pytest.importorskip("apache_beam")


def read_directory_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def source_path(tmp_path):
    arrays = make_flat_arrays([0, 0, 1] * 8, next_observations=True)
    arrays["next_observations"][-2] = 7  # This value makes the inferred schema fail on a worker.
    return save_arrays(tmp_path / "a.hdf5", arrays)


@pytest.fixture
def expected_files(tmp_path, source_path):
    return read_directory_files(rb.convert(source_path, tmp_path / "local/data").path)


@pytest.fixture(scope="module")
def dask_flags():
    distributed_module = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "env": {"PYTHONPATH": str(ROOT)}}
    with distributed_module.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster:
        yield ["--runner=DaskRunner", f"--dask_client_address={cluster.scheduler_address}"]
        with suppress(ValueError):  # Raised when no client remains.
            # Beam leaves its clients open, and they would keep reconnecting.
            while client := distributed_module.Client.current():
                client.close()


def test_convert_beam_flag_on_dask_matches_local_build(tmp_path, source_path, expected_files, dask_flags):
    cli_result = run_cli("convert", source_path, tmp_path / "data", "--beam", " ".join(dask_flags))
    assert cli_result.exit_code == 0, cli_result.output
    assert read_directory_files(tmp_path / "data/1.0.0") == expected_files


class WorkerKillingSource(SubsetSource):
    """Logs each episode that is read, and kills the first process that reads episode 5."""

    def __init__(self, source, directory):
        source = scan_dataset(source)
        super().__init__(source, range(len(source)))
        self.directory = directory

    def read_batch(self, indices, schema, threads):
        if 5 in indices and not (self.directory / "killed").exists():
            (self.directory / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        with (self.directory / "log").open("a") as log:
            log.write(f"{indices[0]}\n")
        return super().read_batch(indices, schema, threads)


def test_beam_executor_survives_killed_worker_and_writes_each_part_once(
    tmp_path, source_path, expected_files, dask_flags
):
    source = WorkerKillingSource(rb.open(source_path).source, tmp_path)
    conversion = rb.convert(source, tmp_path / "data", executor=BeamExecutor.from_flags(dask_flags))
    assert int((tmp_path / "killed").read_text()) != os.getpid()
    assert read_directory_files(conversion.path) == expected_files
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(8))


def test_builder_download_and_prepare_uses_beam_runner(tmp_path, source_path, expected_files):
    import tensorflow_datasets as tfds
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    runner_calls = []

    class CountingRunner(FnApiRunner):
        def run_pipeline(self, *arguments, **options):
            runner_calls.append(self)
            return super().run_pipeline(*arguments, **options)

    builder = rb.RldsBuilder.from_source(source_path, "data", data_dir=tmp_path / "beam")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(beam_runner=CountingRunner()))
    assert runner_calls
    assert read_directory_files(tmp_path / "beam/data/1.0.0") == expected_files


def test_beam_executor_reports_worker_data_error(tmp_path, source_path):
    shard_path = rb.convert(source_path, tmp_path / "rlds").path / "rlds-train.tfrecord-00003"
    shard_path.write_bytes(shard_path.read_bytes()[:-1] + b"?")
    cli_result = run_cli("convert", tmp_path / "rlds", tmp_path / "data", "--beam", "")
    assert cli_result.exit_code == 1
    assert cli_result.stderr.splitlines()[-1].startswith(
        f"error: {shard_path}: episode 3: the record fails its checksum"
    )


def test_beam_executor_rejects_non_rlds_format(tmp_path, source_path):
    assert run_cli("convert", source_path, tmp_path / "b.hdf5", "--to", "d4rl", "--beam", "").exit_code == 2
