"""From dialogues to tokens, of which the assistant's are marked to be learnt."""
