# The batch is global and its micro-batches are fixed, so the result is the same on any number of devices.
# For Fashion-MNIST, add --dataset fashion-mnist.
format-version: 1
model: mnist-dropout
dataset: mnist
normalize: true
schedule: 1f1b
batch-size: 256
max-microbatch-size: 32
optimizer: adadelta
lr: 1.0
lr-schedule: step
gamma: 0.7
epochs: 7
