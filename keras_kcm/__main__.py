"""`python -m keras_kcm` is `keras-kcm`, with the notices that TensorFlow prints as it starts."""

from keras_kcm.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
