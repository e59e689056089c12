name: The regressor waits for a straggler
sim_only: It expects a time, and only the simulator's is exact.
trainer: {devices: 2, strategy: ddp, max_steps: 2}
model: {registered: regressor}
events:
  - {step: 1, ranks: [1], do: stall, duration: 20m}
expect:
  virtual_seconds: 1200.0
