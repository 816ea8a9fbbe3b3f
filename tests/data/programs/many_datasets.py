"""Keeps chunked datasets open as it reads them. HDF5 2.0 gave each a larger chunk cache."""

import tempfile
import time

import h5py
import numpy as np

with tempfile.TemporaryDirectory() as folder:
    with h5py.File(f"{folder}/data.h5", "w") as file:
        file.create_dataset("0", data=np.zeros((4096, 256)), chunks=(32, 256), compression="lzf")
        for number in range(1, 16):
            file.copy("0", str(number))
    with h5py.File(f"{folder}/data.h5") as file:
        datasets = list(file.values())
        for dataset in datasets:
            for row in range(0, 4096, 32):
                dataset[row].sum()
        time.sleep(2)
