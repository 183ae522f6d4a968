import pytest

import halfsight as hs
from halfsight.studies.slurm_settings import SlurmSettings


def test_sbatch_option_names_are_normalised():
    options = {"gres": "gpu:a100:1", "time_min": 5, "exclusive": True, "hold": False}
    expected = {"gres": "gpu:a100:1", "time-min": 5, "exclusive": True}
    assert SlurmSettings.parse({"sbatch": options}).sbatch == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"comment": "a\ntouch x"}, "comment must be .* one line"),
        ({"comment": "a\\' --hold"}, "without quotes or backslashes"),
        ({"comment": ["a"]}, "comment must be"),
        ({"hold\ntouch x": True}, "expected a long option"),
        ({"--gres": "gpu"}, "without dashes"),
        ({"time": 5}, r"set slurm\.time"),
        ({"job-n": "x"}, "--job-name cannot be passed"),
        ({"mem_per_cpu": "1G"}, r"either slurm\.memory or"),
    ],
)
def test_invalid_sbatch_options_are_rejected(options, message):
    with pytest.raises(hs.UsageError, match=message):
        SlurmSettings.parse({"memory": 2, "sbatch": options}, "slurm")
