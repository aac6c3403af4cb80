"""One run of `aris upscale` or `upscale_files`, from its arguments to its results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from aris_deploy.batch import streams
from aris_deploy.batch.jobs import (
    Job,
    check_output_suffix,
    detect_input_suffix,
    find_jobs,
    get_output_suffix,
    is_output_directory,
)
from aris_deploy.batch.ledger import Ledger
from aris_deploy.batch.options import UpscaleOptions
from aris_deploy.batch.steps import JobResult
from aris_deploy.batch.streams import STREAM_NAME
from aris_deploy.core.errors import InputError
from aris_deploy.runtime.fingerprint import ModelFingerprint

Executor = Callable[[list[Job], UpscaleOptions], Iterator[JobResult]]


@dataclass(frozen=True)
class Run:
    jobs: list[Job]
    options: UpscaleOptions
    stream_names: dict[Path, Path]  # the caller's name for each spooled file

    def execute(self, executor: Executor) -> Iterator[tuple[int, JobResult]]:
        """Yield each job's index and result. Only unfinished jobs reach `executor`."""
        ledger, pending = None if self.options.overwrite else self.options.ledger, {}
        for index, job in enumerate(self.jobs):
            if job.error:
                yield index, JobResult(job, error=job.error)
            elif ledger and not self.stream_names and (record := ledger.find_unchanged(job)):
                yield index, JobResult(job, record.shape, skipped=True)
            else:
                pending[job] = index
        for result in executor(list(pending), self.options) if pending else ():
            job, names = result.job, self.stream_names
            if job.output in names and not result.error:
                streams.copy_to_standard_output(job.output)
            named_job = Job(names.get(job.source, job.source), names.get(job.output, job.output))
            yield pending[job], replace(result, job=named_job)


@contextmanager
def prepare_run(
    inputs: Sequence[str],
    output: str,
    format_name: str | None,
    options: UpscaleOptions,
    fingerprint: ModelFingerprint,
) -> Iterator[Run]:
    """Validate the paths and find the jobs. Spooled streams last as long as the context."""
    if not inputs:
        raise InputError(f"inputs must contain at least one path, got {inputs!r}")
    if inputs.count(STREAM_NAME) > 1:
        raise InputError(f"{STREAM_NAME} may be given as an input only once")
    suffix = _get_format_suffix(format_name) if format_name else None
    if output == STREAM_NAME:
        if len(inputs) > 1 or (inputs[0] != STREAM_NAME and Path(inputs[0]).is_dir()):
            raise InputError("standard output takes one file: choose an output directory")
        streams.check_standard_output()
    with ExitStack() as stack:
        paths, stream_names = list(map(Path, inputs)), {}
        for index, name in enumerate(inputs):
            if streams.is_stream(name):
                paths[index] = streams.spool_input(
                    name, Path(stack.enter_context(TemporaryDirectory()))
                )
                stream_names[paths[index]] = Path(name)
        if output == STREAM_NAME:
            suffix = suffix or get_output_suffix(detect_input_suffix(paths[0]) or "", None)
            output = str(Path(stack.enter_context(TemporaryDirectory()), f"stdout{suffix}"))
            stream_names[Path(output)] = Path(STREAM_NAME)
        jobs = find_jobs(paths, output, suffix, options.overwrite)
        if is_output_directory(paths, output):
            options = replace(options, ledger=Ledger(options.compute_digest(fingerprint.digest)))
        yield Run(jobs, options, stream_names)


def _get_format_suffix(format_name: str) -> str:
    """Return the suffix for a format name, such as ".png" for "PNG", or raise InputError."""
    suffix = "." + format_name.lower().removeprefix(".")
    check_output_suffix(Path(f"*{suffix}"))
    return suffix
