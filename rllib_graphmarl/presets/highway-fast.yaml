extends: highway
