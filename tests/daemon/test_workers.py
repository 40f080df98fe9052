import asyncio
import sys

import pytest

from interlock.daemon.workers import Worker


@pytest.mark.parametrize("turns", range(4))
def test_a_job_is_cancelled_even_if_its_answer_arrives_at_that_moment(turns):
    async def race():
        command = (sys.executable, "-S", "-c", "import time; time.sleep(60)")
        pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        worker = Worker(process := await asyncio.create_subprocess_exec(*command, **pipes, start_new_session=True))
        job = asyncio.create_task(worker.run({}, lambda _: 30))
        await asyncio.sleep(0.01)
        process.stdout.feed_data(b'{"result": 1}\n')
        for _ in range(turns):
            await asyncio.sleep(0)
        asked = job.cancel()
        await asyncio.wait([job])
        await worker.stop()
        assert job.cancelled() == asked

    asyncio.run(race())
