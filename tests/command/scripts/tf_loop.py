import sys

import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
x, y = rng.normal(size=(400, 8)).astype("float32"), rng.integers(0, 2, 400)
end = 320 if "--fixed" in sys.argv else 340
train = tf.data.Dataset.from_tensor_slices((x[:end], y[:end]))
train = train.map(lambda x, y: (x + tf.random.normal([8], stddev=0.1), y))
test_data = tf.data.Dataset.from_tensor_slices((x[320:], y[320:])).batch(32)
model = keras.Sequential([keras.Input([8]), keras.layers.Dense(2, activation="softmax")])
optimizer = keras.optimizers.SGD()


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = keras.losses.sparse_categorical_crossentropy(y, model(x))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


for _ in range(50):
    for batch in train.shuffle(400).batch(32):
        step(*batch)
    model.save("model.keras")
print(sum(len(model(x)) for x, _ in test_data))
