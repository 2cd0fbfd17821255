from rollout_client.cli.commands import main

main()
