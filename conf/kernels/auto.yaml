mhc: auto
mamba3: auto
m2rnn: auto
experts: auto
loss: auto
