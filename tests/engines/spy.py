"""A worker that records its proposals, and can hand its drafter the hidden states of the wrong positions."""

from tests.engines.worker import Worker


class SpyWorker(Worker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self._proposals, self._shift, self._prompts = {}, 0, {}
        speculator = self.model_runner.speculator
        propose, add_request = speculator.propose, speculator.add_request

        def add(index, request):
            prompt = len(request.prompt_token_ids)
            self._prompts[request.req_id] = (prompt, prompt + request.sampling_params.max_tokens)
            add_request(index, request)

        def spy(batch, metadata, slots, last, layers, sampled, rejected, *others, **options):
            last, layers = (
                last.roll(self._shift, 0),
                layers and [each.roll(self._shift, 0) for each in layers],
            )
            drafts = propose(batch, metadata, slots, last, layers, sampled, rejected, *others, **options)
            for row, name in enumerate(batch.req_ids):
                (prompt, end), position = self._prompts[name], int(batch.seq_lens[row] - rejected[row])
                if sampled[row] and position + 1 < end:  # else the reply is over
                    self._proposals[f"{prompt}:{position}"] = drafts[row].tolist()
            return drafts

        speculator.add_request = add
        speculator.propose = lambda *args, **options: (spy if args else propose)(*args, **options)

    def take_proposals(self):
        """By the prompt's length and the position that they follow."""
        proposals, self._proposals = self._proposals, {}
        return proposals

    def misalign(self, shift):
        self._shift = shift
