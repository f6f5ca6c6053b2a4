"""A worker that records its proposals, and can hand its drafter the hidden states of the wrong positions."""

from tests.engines.worker import Worker


class SpyWorker(Worker):
    """A worker that listens in on its speculator."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self._proposals = {}
        self._shift = 0
        self._lengths = {}  # of each request: its prompt's, and the most that it may reach
        speculator = self.model_runner.speculator
        self._real_add_request = speculator.add_request
        self._real_propose = speculator.propose
        speculator.add_request = self._add_request
        speculator.propose = self._propose

    def _add_request(self, index, request):
        prompt_length = len(request.prompt_token_ids)
        self._lengths[request.req_id] = (prompt_length, prompt_length + request.sampling_params.max_tokens)
        self._real_add_request(index, request)

    def _propose(self, *args, **options):
        if not args:  # only vLLM's dummy runs pass everything by keyword
            return self._real_propose(**options)
        batch, metadata, slots, last, layers, sampled, rejected, *others = args
        last = last.roll(self._shift, 0)
        if layers:
            layers = [layer.roll(self._shift, 0) for layer in layers]
        drafts = self._real_propose(
            batch, metadata, slots, last, layers, sampled, rejected, *others, **options
        )
        for row, request_id in enumerate(batch.req_ids):
            prompt_length, end = self._lengths[request_id]
            position = int(batch.seq_lens[row] - rejected[row])
            if sampled[row] and position + 1 < end:  # else the reply is over
                self._proposals[f"{prompt_length}:{position}"] = drafts[row].tolist()
        return drafts

    def take_proposals(self):
        """The proposals since the last call, by their prompt's length and the position that they follow."""
        proposals = self._proposals
        self._proposals = {}
        return proposals

    def misalign(self, shift):
        """From now on, give the drafter the hidden states from `shift` rows earlier."""
        self._shift = shift
