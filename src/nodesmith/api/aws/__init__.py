"""The API types of the AWS provider: EC2NodeClass, its CRD and its drift hash."""
