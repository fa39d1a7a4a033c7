"""The C library's workers as guests in someone's program."""

import subprocess

import pytest

from tiny_models import CLASSIFIER, compiled, require

HOST = r"""
#include <assert.h>
#include <signal.h>
#include <stdio.h>
#include <sys/single_threaded.h>
#include <unistd.h>
#include "poem_tiny.h"

int main(void) {
    poem_tiny_context *context;
    sigset_t wanted, mask;
    int received, signals[] = {SIGTERM, SIGINT, SIGRTMIN, SIGRTMAX};
    assert(poem_tiny_open(&context, 100, 3, NULL, 0) == POEM_TINY_OK);
    assert(!__libc_single_threaded); /* the C library made the workers */
    assert(poem_tiny_self_test(context, NULL) == POEM_TINY_OK);
    for (int at = 0; at < 4; at++) {
        sigemptyset(&wanted), sigaddset(&wanted, signals[at]);
        sigprocmask(SIG_BLOCK, &wanted, &mask);
        assert(!sigismember(&mask, signals[at])); /* the caller's own mask is as it was */
        kill(getpid(), signals[at]);
        usleep(20000);
        assert(!sigwait(&wanted, &received) && received == signals[at]);
    }
    assert(!setgid(getgid())); /* waits until every thread has handled the C library's own signal */
    poem_tiny_close(context);
    return puts("done") < 0;
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("threads")
    compiled().save_standalone(made)
    (made / "host.c").write_text(HOST)
    return made


@pytest.mark.parametrize("linking", ["libpoem_tiny.a", "-static libpoem_tiny.a", "-L. -lpoem_tiny -Wl,-rpath,$ORIGIN"])
def test_workers_are_posix_threads_that_take_none_of_the_program_s_signals(folder, linking):
    subprocess.run([require("cc"), "host.c", *linking.split(), "-pthread", "-o", "host"], cwd=folder, check=True)
    done = subprocess.run([folder / "host"], capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


def test_a_32_bit_runner_opens_large_files_and_runs_its_own_threads(tmp_path):
    compiled(CLASSIFIER, "armv7").save_standalone(tmp_path)
    command = [require("qemu-arm"), "-strace", tmp_path / "poem-run", "verify", "--threads", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    opened = [line for line in done.stderr.splitlines() if "openat(" in line]
    assert "passed" in done.stdout and opened and all("O_LARGEFILE" in line for line in opened)
