extends: spread
