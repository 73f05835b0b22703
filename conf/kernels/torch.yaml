mhc: torch
mamba3: torch
m2rnn: torch
experts: torch
loss: torch
attention: torch
muon: torch
others: torch
