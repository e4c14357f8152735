def of_keras(input_shape, num_classes):
    import keras

    ids = keras.Input(input_shape, dtype="int32")
    base = keras.layers.Embedding(31, 3, trainable=False)(keras.ops.mod(ids, 31))
    return keras.Model(ids, keras.layers.Dense(num_classes)(keras.layers.Flatten()(base)))
