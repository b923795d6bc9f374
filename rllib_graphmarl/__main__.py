from rllib_graphmarl.cli.main import main

main()
