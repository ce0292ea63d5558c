name: rb_rlu_atari
description: Everything that a DQN agent saw while it learned, for 46 games and five runs. A shard is a checkpoint.
homepage: https://github.com/google-deepmind/deepmind-research/tree/master/rl_unplugged
license: Apache-2.0 for the repository, whose README names no separate licence for the data
citation: >-
  @misc{gulcehre2020rl, title={RL Unplugged: Benchmarks for Offline Reinforcement Learning},
  author={Caglar Gulcehre and Ziyu Wang and Alexander Novikov and others},
  year={2020}, eprint={2006.13888}, archivePrefix={arXiv}}
format: rl-unplugged
base_url: https://storage.googleapis.com/rl_unplugged

# Each record is one episode. The source publishes no reference scores.
variants:
  "{game}_run_{run}":
    environment: "{game}"
    file: atari_episodes_ordered/{game}/run_{run}
    shards: 50
    for_each:
      game:
        [Alien, Amidar, Assault, Asterix, Atlantis, BankHeist, BattleZone, BeamRider, Boxing, Breakout, Centipede,
         ChopperCommand, CrazyClimber, DemonAttack, DoubleDunk, Enduro, FishingDerby, Freeway, Frostbite, Gopher,
         Hero, IceHockey, Jamesbond, Kangaroo, Krull, KungFuMaster, MsPacman, NameThisGame, Phoenix, Pong, Pooyan,
         Qbert, Riverraid, RoadRunner, Robotank, Seaquest, SpaceInvaders, TimePilot, UpNDown, VideoPinball,
         WizardOfWor, YarsRevenge, Zaxxon]
      run: [1, 2, 3, 4, 5]
  "{short_game}_run_{run}":
    environment: "{short_game}"
    file: atari_episodes_ordered/{short_game}/run_{run}
    shards: 49
    for_each:
      short_game: [Carnival, Gravitar, StarGunner]
      run: [1, 2, 3, 4, 5]
