workspace(name = "lockstep")
