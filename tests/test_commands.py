from unifops.cli import main
from unifops.cpu import disk_cache


def test_info(capsys):
    assert main(["info", "--compile"]) == 0
    printed = capsys.readouterr().out
    for expected in ("processor", "threads", str(disk_cache.folder()), "numpy", "torch", "every op: cpu, reference"):
        assert expected in printed
