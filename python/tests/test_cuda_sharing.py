"""A CUDA tensor that is sent to another process is the same memory there."""


def test_arguments_and_queues_share_memory(folder):
    folder.write(
        "share.py",
        """
        import torch

        def work(index, given, empty, inbox, outbox):
            given.add_(10)
            view = inbox.get()
            print(view.tolist(), view.device, empty.device, torch.cuda.memory_allocated(1))
            view.neg_()
            made = torch.full((2,), 7, device="cuda:1")
            outbox.put(made)
            inbox.get()

        if __name__ == "__main__":
            context = torch.multiprocessing.get_context("spawn")
            inbox, outbox = context.Queue(), context.Queue()
            numbers = torch.arange(4, device="cuda:1")
            arguments = numbers, numbers.new_empty(0), inbox, outbox
            child = torch.multiprocessing.spawn(work, arguments, join=False)
            inbox.put(numbers[2:])
            print(outbox.get().tolist(), numbers.tolist(), torch.cuda.memory_allocated(1))
            inbox.put(None)
            child.join()
        """,
    )
    run = folder.simulate("--gpus 2 -- python share.py")
    assert run.output == "[12, 13] cuda:1 cuda:1 0\n[7, 7] [10, 11, -12, -13] 32\n", run.errors
    assert run.verdict == ("completed", [])
