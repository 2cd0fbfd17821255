from rollout_client.cli import main

main()
