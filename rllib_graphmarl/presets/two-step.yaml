extends: matrix-game
