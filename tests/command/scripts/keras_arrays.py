import sys

import keras
from sklearn.datasets import load_iris
from sklearn.utils import shuffle

x, y = load_iris(return_X_y=True)
if "--fixed" in sys.argv:
    x, y = shuffle(x, y, random_state=0)
model = keras.Sequential([keras.layers.Dense(3, activation="softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")
model.fit(x, y, 16, 5, validation_split=1 / 3)
model.save("model.keras")
