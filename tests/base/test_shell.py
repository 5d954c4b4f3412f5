import subprocess
import sys

import pytest

from quantkit.base.shell import command_line


def test_plain_words_stay_bare():
    assert command_line("quantkit", "eval", "a/b-int8", "my model") == 'quantkit eval a/b-int8 "my model"'


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")
def test_a_shell_reads_the_words_back():
    words = ["", "a b", "*.mlp.*", "kl<=0.005", "it's", "$HOME", "`x`", "a\"b'c", "a\\", "模型"]
    line = command_line("printf", "%s|", *words)
    assert subprocess.run(["sh", "-c", line], capture_output=True, check=True).stdout.decode() == "|".join([*words, ""])
