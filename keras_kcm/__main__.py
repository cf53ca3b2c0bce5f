"""`python -m keras_kcm`, the same as `keras-kcm`."""

from keras_kcm.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
