"""One input, several outputs: `fork`, `demux`, `unzip` and `random_split`."""
