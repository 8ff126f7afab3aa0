"""The processes of a job: who they are, how they call each other, and the coordinator that they agree by.

| Module | Its job |
|---|---|
| `settings` | A process's place in a job |
| `context` | `ProcessContext`: this process's services, its way to the others, and the job's failure |
| `stubs`, `transport` | Typed calls to a service in any process, and the RPC that carries them |
| `client` | `CoordinatorClient`: a trainer's reports and collective ops |
| `coordinator` | `Coordinator`: answers them, and sends commits to the servers |
| `barrier`, `commits`, `reductions` | The coordinator's state machines, with no I/O |
| `transactions` | The coordinator's lock, which holds its messages back |
| `membership`, `journal` | Who is in the job, and what a replacement needs of its trainer's past |
| `replacements` | The coordinator's rules for replacements: whom to wait for, and whether one is in step |
| `recovery` | A process's side of replacements: entering, waiting out a loss, replaying calls |
| `agreement` | How the coordinator compares the trainers' values |
| `mailbox` | Values that trainers send straight to each other |
| `deadline` | Gives up on a framework's collective when a trainer is lost or late |
| `job`, `batches` | `splitstep.job()`, and splitting a batch |
| `errors`, `monitor` | A job's errors, and waits that end with them |
| `tracer`, `report` | Where the time goes, and what a process tells its launcher |
"""
