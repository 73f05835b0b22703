mhc: auto
mamba3: auto
m2rnn: auto
experts: auto
loss: auto
attention: auto
muon: auto
others: auto
