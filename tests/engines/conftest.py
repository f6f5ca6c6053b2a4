import pytest

from tests.engines.lab import open_lab


@pytest.fixture(scope="package")
def lab(tiny, tmp_path_factory):
    with open_lab(tiny, tmp_path_factory.mktemp("traces")) as lab:
        with lab.engine("plain") as engine:  # also starts the fork server
            lab.prompts = [[(7 * i + n * i * i) % 256 for i in range(n)] for n in (1, 5, 31, 64, 130, 255)]
            lab.expected = [
                reply.token_ids for reply in engine.generate(lab.prompts, max_tokens=40, temperature=0)
            ]
            lab.seeded = {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.2, "seed": 7}
            lab.expected_seeded = [
                r.token_ids for r in engine.generate(lab.prompts, max_tokens=40, **lab.seeded)
            ]
        yield lab


@pytest.fixture(scope="package")
def drafter(lab):
    with lab.drafter() as drafter:
        yield drafter
